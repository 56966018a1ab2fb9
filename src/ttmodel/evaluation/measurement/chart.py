"""Draws throughput against latency as an SVG that needs no script or font, and is readable on a dark page."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from html import escape

from ttmodel.cards.result_tables import has_example_rows
from ttmodel.evaluation.measurement.rows import Row, get_row_shape

WIDTH = 820
HEIGHT = 440
LEFT = 72
RIGHT = 640
TOP = 64
BOTTOM = 384
LEGEND_STEP = 20
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
DASHES = ("none", "6 3", "2 3")


@dataclass(frozen=True)
class Point:
    """One row of a sweep, as a point of the chart."""

    latency: float
    rate: float
    users: int


@dataclass(frozen=True)
class Axis:
    """A linear or logarithmic axis between the pixel coordinates `start` and `end`."""

    ticks: Sequence[float]
    start: float
    end: float
    logarithmic: bool = False

    def to_pixel(self, value: float) -> float:
        """Return the pixel coordinate of `value`."""
        low = self._scale_value(self.ticks[0])
        high = self._scale_value(self.ticks[-1])
        fraction = (self._scale_value(value) - low) / (high - low)
        return round(self.start + fraction * (self.end - self.start), 1)

    def _scale_value(self, value: float) -> float:
        return math.log(value) if self.logarithmic else value


def render_chart(rows: Sequence[Row], title: str) -> str | None:
    """Return an SVG with a line for each ISL and OSL and a point for each user count, or None without any data."""
    has_examples = has_example_rows(rows)
    rate_key = "requests_s" if has_examples else "output_tok_s"
    lines: dict[str, list[Point]] = {}
    for row in sorted(rows, key=lambda row: astuple(get_row_shape(row))):
        if row["e2el_s"] and row[rate_key]:
            name = "All examples" if has_examples else f"{row['isl']:,} / {row['osl']:,}"
            lines.setdefault(name, []).append(Point(row["e2el_s"], row[rate_key], row["users"]))
    points = [*line for line in lines.values()]
    if not points:
        return None
    x = _create_axis([point.latency for point in points], LEFT, RIGHT)
    y = _create_axis([point.rate for point in points], BOTTOM, TOP)
    height = max(HEIGHT, TOP + LEGEND_STEP * (len(lines) + 2))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
        ' role="img" font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#333333">',
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#ffffff"/>',
        _render_text(LEFT, 26, "".join(filter(str.isprintable, title))[:80], 'font-size="15" font-weight="bold"'),
        _render_text(LEFT, 45, "Throughput against latency. Each point shows its number of users.", 'fill="#666666"'),
        *_render_axes(x, y, "requests/s" if has_examples else "tok/s"),
        _render_text(RIGHT + 24, TOP + 4, "Requests" if has_examples else "ISL / OSL", 'font-weight="bold"'),
    ]
    label_positions: list[tuple[float, float]] = []
    for index, (name, line) in enumerate(lines.items()):
        parts += _render_line(index, name, line, x, y, label_positions)
    return "\n".join([*parts, "</svg>\n"])


def _create_axis(values: Sequence[float], start: float, end: float) -> Axis:
    if max(values) > 10 * min(values):
        return Axis(_compute_log_ticks(min(values), max(values)), start, end, logarithmic=True)
    return Axis(_compute_linear_ticks(max(values)), start, end)


def _render_axes(x: Axis, y: Axis, unit: str) -> Iterator[str]:
    for tick in x.ticks:
        yield f'<path d="M{x.to_pixel(tick)} {TOP}V{BOTTOM}" stroke="#e6e6e6"/>'
        yield _render_text(x.to_pixel(tick), BOTTOM + 18, f"{tick:,g}", 'text-anchor="middle"')
    for tick in y.ticks:
        colour = "#e6e6e6" if tick else "#999999"
        yield f'<path d="M{LEFT} {y.to_pixel(tick)}H{RIGHT}" stroke="{colour}"/>'
        yield _render_text(LEFT - 8, y.to_pixel(tick) + 4, f"{tick:,g}", 'text-anchor="end"')
    latency = f"End-to-end latency of a request (s{', log scale' if x.logarithmic else ''})"
    yield _render_text((LEFT + RIGHT) / 2, BOTTOM + 42, latency, 'text-anchor="middle"')
    throughput = f"Output of all users ({unit}{', log scale' if y.logarithmic else ''})"
    yield _render_text(-(TOP + BOTTOM) / 2, 22, throughput, 'text-anchor="middle" transform="rotate(-90)"')


def _render_line(
    index: int, name: str, points: Sequence[Point], x: Axis, y: Axis, label_positions: list[tuple[float, float]]
) -> Iterator[str]:
    """Yield the elements of one line and its legend entry. A label that would overlap another is omitted."""
    colour = COLOURS[index % len(COLOURS)]
    stroke = f'stroke="{colour}" stroke-width="2" stroke-dasharray="{DASHES[index // len(COLOURS) % len(DASHES)]}"'
    positions = [(x.to_pixel(point.latency), y.to_pixel(point.rate)) for point in points]

    coordinates = " ".join(f"{point_x},{point_y}" for point_x, point_y in positions)
    yield f'<polyline points="{coordinates}" fill="none" {stroke}/>'
    for point, (point_x, point_y) in zip(points, positions, strict=True):
        yield f'<circle cx="{point_x}" cy="{point_y}" r="3.5" fill="{colour}"/>'
        if all(abs(point_x - label_x) > 14 or abs(point_y - label_y) > 10 for label_x, label_y in label_positions):
            label_positions.append((point_x, point_y))
            yield _render_text(
                point_x - 4, point_y - 6, str(point.users), f'font-size="10" text-anchor="end" fill="{colour}"'
            )
    legend_y = TOP + LEGEND_STEP * (index + 1)
    yield f'<path d="M{RIGHT + 24} {legend_y}h22" {stroke}/>'
    yield _render_text(RIGHT + 54, legend_y + 4, name)


def _render_text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(text)}</text>'


def _compute_linear_ticks(largest: float) -> list[float]:
    step = next(number for number in _iter_round_numbers(largest / 7) if number >= largest / 7)
    return [step * count for count in range(math.floor(largest / step) + 2)]


def _compute_log_ticks(smallest: float, largest: float) -> list[float]:
    ticks: list[float] = []
    for number in _iter_round_numbers(smallest / 10):
        if number < smallest:
            ticks.clear()
        ticks.append(number)
        if number > largest:
            break
    return ticks


def _iter_round_numbers(start: float) -> Iterator[float]:
    """Yield 1, 2, 5, 10 and so on, from the power of ten at or below `start`."""
    power = math.floor(math.log10(start))
    while True:
        yield from (digit * 10.0**power for digit in (1, 2, 5))
        power += 1
