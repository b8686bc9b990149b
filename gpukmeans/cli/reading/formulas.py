"""Find a formula that was never calculated. Calamine reads its cell as empty, or as 0.

Programs that write workbooks leave the calculation to the spreadsheet. openpyxl then saves no
value, and XlsxWriter saves 0. Calamine does not show formulas, so the sheet's XML is read here.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, fromstring, iterparse
from zipfile import BadZipFile, ZipFile, is_zipfile

_BOOK, _LINKS = "xl/workbook.xml", "xl/_rels/workbook.xml.rels"
_ODS_CONTENT, _ODS = "content.xml", "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_FORMULA = re.compile(rb"[<:]f[ />]")


def uncalculated_cell(path: Path, sheet: str) -> str | None:
    """Where the first such formula of a sheet is, such as "C2". Binary formats are not searched."""
    if not is_zipfile(path):
        return None
    try:
        with ZipFile(path) as archive:
            if _ODS_CONTENT in (parts := archive.namelist()):
                return _search_ods(archive, sheet)
            return _search_xlsx(archive, sheet) if _BOOK in parts else None
    except (BadZipFile, KeyError, ParseError) as error:
        raise ValueError(f"it is damaged or cut short: {error}") from None


def _search_ods(archive: ZipFile, sheet: str) -> str | None:
    if b":formula=" not in archive.read(_ODS_CONTENT):
        return None
    is_in_sheet = False
    with archive.open(_ODS_CONTENT) as xml:
        for event, element in iterparse(xml, ["start", "end"]):
            if event == "start":
                if element.tag == f"{_ODS}table":
                    is_in_sheet = element.get(f"{_ODS}name") == sheet
            elif element.tag == f"{_ODS}table-row":
                for cell in element.iterfind(f"*[@{_ODS}formula]") if is_in_sheet else ():
                    if not (len(cell) or any(key.endswith("}value-type") for key in cell.attrib)):
                        return "a cell"
                element.clear()
    return None


def _search_xlsx(archive: ZipFile, sheet: str) -> str | None:
    book = fromstring(archive.read(_BOOK))
    links = {link.get("Id"): link.attrib["Target"] for link in fromstring(archive.read(_LINKS))}
    entries = {entry.get("name"): entry.attrib for entry in book.iterfind(".//{*}sheet")}
    target = next(links[link] for key, link in entries[sheet].items() if key.endswith("}id"))
    part = target[1:] if target.startswith("/") else f"xl/{target}"
    if not _FORMULA.search(archive.read(part)):  # far faster than parsing
        return None
    # A workbook that a spreadsheet has saved does not ask to be calculated when it is opened.
    flags = (each.get("fullCalcOnLoad") for each in book.iterfind("{*}calcPr"))
    are_placeholders, first = any(flag in ("1", "true") for flag in flags), None
    for cell in _formula_cells(archive, part):
        place, value = cell.get("r", "a cell"), cell.findtext("{*}v")
        if value is None or (not value and cell.get("t") != "str"):  # text may be empty
            return place
        are_placeholders, first = are_placeholders and value == "0", first or place
    return first if are_placeholders else None


def _formula_cells(archive: ZipFile, part: str) -> Iterator[Element]:
    with archive.open(part) as xml:
        for _, element in iterparse(xml):
            if element.tag.endswith("}row"):
                yield from element.iterfind("{*}c[{*}f]")
                element.clear()
