"""Pixels to pixels. Parameters are drawn apart from applying them, so images and clips share each transform."""
