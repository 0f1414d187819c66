"""The files of labelling tools, each as a table with a row for each image and the same columns."""
