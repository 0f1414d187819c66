"""The files that public benchmarks come with."""
