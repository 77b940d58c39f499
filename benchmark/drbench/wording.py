"""Phrases that the commands, the library and the report share."""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def mlflow_lags(cause: str) -> str:
    return f"MLflow cannot be updated for now, and will catch up later: {cause}"


def path_for_csv(path: str) -> str:
    """./ keeps a spreadsheet from running a name such as =1+1, and keeps it a path."""
    return path if path[:1].isalnum() or path.startswith((".", "/")) else f"./{path}"
