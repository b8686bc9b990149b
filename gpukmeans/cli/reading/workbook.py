"""Excel workbooks. Calamine reads a sheet, which is saved as CSV and then read as such."""

import csv
from functools import partial
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from gpukmeans.cli.reading.formulas import uncalculated_cell
from gpukmeans.cli.reading.number_format import FormatEvidence
from gpukmeans.cli.reading.text.reader import TextReader
from gpukmeans.utils.text import listed, quoted


class WorkbookReader(TextReader):
    def read(self, *paths: Path) -> None:
        try:
            with paths[0].open("rb") as file:
                sheet = self._sheet(CalamineWorkbook.from_filelike(file))
        except CalamineError as error:
            raise ValueError(
                f"it is an archive, but no workbook that can be read ({error}); "
                "unpack it, or save the sheet as CSV"
            ) from None
        if cell := uncalculated_cell(paths[0], sheet.name):
            raise ValueError(
                f"the formula in {cell} has no saved value; "
                "open the workbook in a spreadsheet, recalculate it, and save it"
            )
        mark, copy = self.options.decimal or ".", self.scratch / "sheet"
        # Keep the empty rows at the top, so that line numbers equal the sheet's row numbers.
        rows = [[]] * (sheet.start or (0, 0))[0] + sheet.to_python()
        with copy.open("w", encoding="utf-8-sig", newline="") as text:
            csv.writer(text).writerows([_as_typed(cell, mark) for cell in row] for row in rows)
        self.options = self.options._replace(delimiter=",", decimal=mark, encoding=None)
        super().read(copy)

    def _sheet(self, workbook: Any) -> Any:
        """The sheet of `--sheet`, or else the only visible one that has cells, or numbers."""
        sheets = [each for each in workbook.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        read = partial(workbook.get_sheet_by_name, load_merged_cells=False)
        if (asked := self.options.sheet) is not None:
            if asked not in (names := [sheet.name for sheet in sheets]):
                known = listed([*map(quoted, names)])
                raise ValueError(f"--sheet {quoted(asked)} is none of its sheets: {known}")
            return read(asked)
        visible = (sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible)
        filled = [sheet for sheet in map(read, visible) if sheet.height]
        if not filled:
            raise ValueError("it is empty")
        if len(filled) == 1:
            return filled[0]
        if len(numeric := [*filter(_has_numbers, filled)]) != 1:
            names = [quoted(sheet.name) for sheet in filled]
            raise ValueError(f"it has the sheets {listed(names)}; choose one with --sheet")
        self.notes.append(f"Read the sheet {quoted(numeric[0].name)}, since no other has numbers.")
        return numeric[0]


def _has_numbers(sheet: Any) -> bool:
    cells = (_as_typed(cell, ".") for row in sheet.iter_rows() for cell in row)
    return any(FormatEvidence.of([cell]).numbers for cell in cells if cell)


def _as_typed(cell: Any, mark: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", mark)
    return str(cell).upper() if isinstance(cell, bool) else str(cell)
