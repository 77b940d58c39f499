"""A finished run's summary: all that the report needs of it, and nothing about single images."""
