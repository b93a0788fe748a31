# %% [markdown]
# # Exploring the results
#
# Every measurement on this site comes from a CSV file in `benchmarks/`. This notebook shows how to
# load those files into pandas and ask your own questions. You can run it from any folder of the
# repository, and the outputs below were produced when the site was built.
#
# ## Throughput
#
# `read_rows` reads a result file, even one that a spreadsheet has saved. Each row is one benchmark
# case. The table shows samples per second on one H100 with JAX, for kmgpu, for plain Keras `fit`,
# and for `fit` with a tuned input pipeline. Where several settings were tried, we keep the fastest.

# %%
from pathlib import Path

import pandas as pd

from kmgpu.results import read_rows
from kmgpu.results.convergence import CONVERGENCE

folders = [Path.cwd(), *Path.cwd().parents]
root = next(it for it in folders if (it / "benchmarks").is_dir())
results = root / "benchmarks" / "results"

compared = ["keras_fit", "keras_fit_tuned", "kmgpu"]
peers = pd.DataFrame(
    row
    for row in read_rows(results / "h100" / "peers.csv")
    if row.ok and row.implementation in compared and "batch_callback" not in row.options
)
rates = peers.pivot_table(
    index=["run_id", "model", "batch_per_device"],
    columns="implementation",
    values="samples_per_sec",
    aggfunc="max",
).dropna()  # a language model has no tuned pipeline
rates.droplevel("run_id").round().astype("Int64")

# %% [markdown]
# ## Ratios
#
# The files store no ratios, so you compute them yourself. Compare only rows with the same `run_id`.
# Those were measured together on one machine, and throughput can vary a lot between runs. Here is
# kmgpu's throughput divided by that of each way to call `fit`.

# %%
gains = rates.drop(columns="kmgpu").rdiv(rates["kmgpu"], axis="index")
gains.droplevel("run_id").round(2)

# %% [markdown]
# ## Settings
#
# The `settings` column holds a case's options as `key=value` words, and `row.options` returns them
# as a dictionary. The next table shows samples per second for two CPU processes that train together
# on TensorFlow. Its rows are the methods of gradient compression, and its columns are the bandwidth
# of the link between the processes in Mbit/s, where 0 means no limit.

# %%
rows = read_rows(results / "amd-epyc-2-cores" / "slow_link.csv")
pairs = pd.DataFrame(
    {"compression": "none", **row.options, "rate": row.samples_per_sec}
    for row in rows
    if row.ok and row.devices == 2 and row.backend == "tensorflow"
    if "local_steps" not in row.options
)
pairs.pivot_table("rate", "compression", "link_mbit").round().astype(int)

# %% [markdown]
# ## Noise
#
# Before you trust a difference, compare it with the variation between repeated runs. This table
# shows the final test accuracy in percent for each training method, as the mean, lowest and highest
# over several random seeds. The replicas were simulated on one H100. Where the ranges of two
# methods overlap, these runs do not decide which is better.

# %%
curves = pd.DataFrame(CONVERGENCE.read(results / "h100" / "convergence.csv"))
final = curves.query("epoch == epochs").groupby("method")["val_accuracy"]
percent = 100 * final.agg(["mean", "min", "max"])
percent.sort_values("mean", ascending=False).round(2)
