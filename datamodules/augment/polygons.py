"""The few sums on polygons that following boxes needs. They have so few corners that NumPy would be slower."""

from collections.abc import Sequence

from datamodules.augment.warping import Matrix

Polygon = list[tuple[float, float]]
"""Its corners in order, as (x, y)."""


def inverse(matrix: Matrix) -> Matrix:
    a, b, c, d, e, f = matrix
    scale = a * e - b * d
    return e / scale, -b / scale, (b * f - c * e) / scale, -d / scale, a / scale, (c * d - a * f) / scale


def product(second: Matrix, first: Matrix) -> Matrix:
    (a, b, c, d, e, f), (g, h, i, j, k, m) = second, first
    return a * g + b * j, a * h + b * k, a * i + b * m + c, d * g + e * j, d * h + e * k, d * i + e * m + f


def moved(polygon: Polygon, matrix: Matrix) -> Polygon:
    a, b, c, d, e, f = matrix
    return [(a * x + b * y + c, d * x + e * y + f) for x, y in polygon]


def bounds(polygon: Polygon) -> tuple[float, float, float, float]:
    """Left, top, right and bottom."""
    xs, ys = zip(*polygon or [(0.0, 0.0)])
    return min(xs), min(ys), max(xs), max(ys)


def area(polygon: Polygon) -> float:
    return abs(sum(x * y2 - x2 * y for (x, y), (x2, y2) in zip(polygon, polygon[1:] + polygon[:1]))) / 2


def clipped(polygon: Polygon, box: Sequence[float]) -> Polygon:
    """The part of a convex polygon inside a (left, top, right, bottom) box, after Sutherland and Hodgman."""
    for axis, sign, edge, reach in zip((0, 1, 0, 1), (1, 1, -1, -1), box, bounds(polygon)):
        if sign * (reach - edge) > -1e-9:
            continue
        depths, inside = [sign * (corner[axis] - edge) for corner in polygon], []
        for at, ((x, y), depth) in enumerate(zip(polygon, depths)):
            if depth * depths[at - 1] < 0:
                (last_x, last_y), along = polygon[at - 1], depth / (depth - depths[at - 1])
                inside.append((x + along * (last_x - x), y + along * (last_y - y)))
            if depth >= 0:
                inside.append((x, y))
        polygon = inside
    return polygon
