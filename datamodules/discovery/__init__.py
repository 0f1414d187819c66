"""From a listing to a manifest: the only code that infers."""
