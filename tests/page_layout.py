"""What a reader would find cut off on a page of the report, in Chromium."""

import base64
import io
import shutil

import numpy as np
from PIL import Image

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_MEASURE = """() => {
    const root = document.documentElement, all = query => [...document.querySelectorAll(query)];
    const isCut = element => {
        const box = element.getBoundingClientRect();
        for (let outer = element.parentElement; outer; outer = outer.parentElement) {
            const room = outer.getBoundingClientRect();
            const clips = outer == root || getComputedStyle(outer).overflowX != "visible";
            if (clips && (box.right > room.right + 1 || box.left < room.left - 1)) return true;
        }
        return false;
    };
    return {
        overflow: root.scrollWidth - root.clientWidth,
        charts: all(".chart img").map(x => [isCut(x), x.currentSrc]),
        tables: all("table").filter(isCut).map(x => x.innerText.slice(0, 60)),
    };
}"""


def cut_off(page):
    """A line for each chart or table that is not whole, and for a page that scrolls sideways."""
    layout = page.evaluate(_MEASURE)
    faults = [f"the page is {layout['overflow']} px too wide"] * (layout["overflow"] > 0)
    for number, (is_cut, address) in enumerate(layout["charts"], 1):
        faults += [f"chart {number} is cut by the page"] * is_cut
        faults += [f"chart {number} runs off its own picture"] * _has_ink_at_an_edge(address)
    return faults + [f"a table is cut: {text!r}" for text in layout["tables"]]


def _has_ink_at_an_edge(address):
    kind, _, data = address.partition(";base64,")
    if kind != "data:image/png":
        return False
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(data))).convert("L"))
    return bool(np.ptp(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])) > 64)
