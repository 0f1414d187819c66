"""From a manifest to samples. Nothing here infers, or imports `discovery`."""
