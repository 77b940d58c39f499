"""From a study to its cells, and from those to checked runs with ids."""
