"""How tables and sentences write numbers."""

import math


def figure(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 99.95 or value == 0 else f"{value:#.3g}"


def change(middle: float, low: float, high: float) -> str:
    """A relative change with its interval."""
    interval = "" if math.isnan(low) else f" [{100 * low:+.1f}, {100 * high:+.1f}]"
    return "" if math.isnan(middle) else f"{middle:+.1%}{interval}"
