"""The table that `compare` returns. Users' pickles name this module and its class."""

import pandas as pd


class Summary(pd.DataFrame):
    """A DataFrame that shows every row and column, as does any table that is selected from it."""

    @property
    def _constructor(self) -> type["Summary"]:
        return Summary

    def __repr__(self) -> str:
        return self.to_string()

    def _repr_html_(self) -> str | None:
        return self.to_html(border=0) if pd.get_option("display.notebook_repr_html") else None
