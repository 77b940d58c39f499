"""`python -m drbench` is `bench`, for a checkout that is not installed."""

from drbench.cli import main

if __name__ == "__main__":
    main()
