"""Commands that examine a machine. Like training, they need neither MLflow nor pydantic."""
