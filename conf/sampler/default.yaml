# @package _global_
# The task's own: shuffle, or balanced for retrieval.
sampler: null
