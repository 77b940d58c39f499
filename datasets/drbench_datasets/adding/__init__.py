"""`bench data add`: from a user's images and labels to a dataset in the data root."""
