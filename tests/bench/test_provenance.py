import subprocess

from kmgpu.bench.provenance import current_commit


def test_changed_code_marks_the_commit_and_new_results_do_not(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.org"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    code, rows = tmp_path / "src/code.py", tmp_path / "benchmarks/results/lab/quick.csv"
    for path in (code, rows):
        path.parent.mkdir(parents=True)
        path.write_text("1")
    git("init")
    git("add", ".")
    git("commit", "--no-gpg-sign", "-m", "Start")
    commit = git("rev-parse", "HEAD")[:12]
    rows.write_text("2")
    assert current_commit(tmp_path) == commit
    code.write_text("2")
    assert current_commit(tmp_path) == f"{commit}-dirty"
