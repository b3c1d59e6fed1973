"""Fit tables to the page. One that is too wide shows each row as a card of named values."""

from bs4 import BeautifulSoup, Tag

_CHARACTER_PIXELS, _PADDING_PIXELS, _CARD_PADDING_PIXELS = 8, 16, 12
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
                # Each card then wraps as the others do, and like values stand one above another.
                width = f"--column:{_card_pixels(head, cells)}px"
                for cell in cells:
                    cell["data-label"] = head.get_text().strip()
                    cell["style"] = f"{width};{cell.get('style', '')}"
    return str(page)


def explained_columns(html: str) -> dict[str, str]:
    """What the headings say of themselves as tooltips, which a phone cannot show."""
    if "<th" not in html:
        return {}
    headings = BeautifulSoup(html, "html.parser").select("th[title]")
    return {heading.get_text(): str(heading["title"]) for heading in headings}


def _card_pixels(head: Tag, cells: list[Tag]) -> int:
    characters = max([0.8 * len(head.get_text()), *(len(x.get_text().strip()) for x in cells)])
    return round(_CHARACTER_PIXELS * characters) + _CARD_PADDING_PIXELS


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
