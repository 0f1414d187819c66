# @package _global_
mixup: null
