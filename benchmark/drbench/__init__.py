"""A reproducible benchmark of ordinal methods for grading diabetic retinopathy."""
