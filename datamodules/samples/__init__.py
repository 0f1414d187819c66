"""From a manifest to samples, with nothing inferred."""
