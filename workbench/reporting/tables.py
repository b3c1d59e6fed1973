"""Fit tables to the page. One that is too wide shows each row as a card of named values."""

from bs4 import BeautifulSoup, Tag

_CHARACTER_PIXELS, _PADDING_PIXELS = 8, 16
_WRAPS_AT = 18  # Characters; a cell of several words can be this narrow.
_ROOM_PIXELS = {"phone": 350, "tablet": 600, "desktop": 920}  # As style.css has them.


def fitted(html: str) -> str:
    """Give each table a box to scroll in, and name the widths of screen that it is too wide for."""
    if "<table" not in html:
        return html
    page = BeautifulSoup(html, "html.parser")
    for table in page.find_all("table"):
        table.wrap(page.new_tag("div", attrs={"class": "scrolls"}))
        if columns := _columns(table):
            pixels = sum(_PADDING_PIXELS + _CHARACTER_PIXELS * _width(x) for x in columns)
            marks = [f"cards-on-{name}" for name, room in _ROOM_PIXELS.items() if pixels > room]
            table["class"] = " ".join([*table.get_attribute_list("class"), *marks[-1:]])
            for head, *cells in columns if marks else ():
                for cell in cells:
                    cell["data-label"] = head.get_text()
    return str(page)


def _columns(table: Tag) -> list[tuple[Tag, ...]]:
    """Each column's heading and cells, if there is one row of headings and no merged cell.

    A row that is one cell from edge to edge is a remark on the row above, and is left out.
    """
    rows = [list(row.find_all(["th", "td"], recursive=False)) for row in table.find_all("tr")]
    if not table.thead or len(table.thead.find_all("tr")) != 1:
        return []
    rows = [row for row in rows if not (len(row) == 1 and row[0].has_attr("colspan"))]
    return list(zip(*rows, strict=True)) if len({*map(len, rows)}) == 1 else []


def _width(column: tuple[Tag, ...]) -> int:
    head, *texts = (cell.get_text().strip() for cell in column)
    words = (word for text in (head, *texts) for word in text.split())
    return max([0, *map(len, words), *(min(len(text), _WRAPS_AT) for text in texts)])
