"""`python -m kmgpu` is the `kmgpu` command."""

from kmgpu.cli import main

if __name__ == "__main__":
    main()
