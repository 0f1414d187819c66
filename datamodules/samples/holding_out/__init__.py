"""Which samples `val_split` and `folds` hold out, and what a checkpoint keeps of that."""
