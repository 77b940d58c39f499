"""What is stored of runs: their folders, summaries and packs, and which of them are current."""
