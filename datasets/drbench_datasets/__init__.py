"""Fundus datasets: their cards, split lists, images and caches. Independent of the harness and of torch."""
