"""`returnn.util.file_cache`."""

__all__ = ["CachedFile"]


class CachedFile(str):
    """The name of a file that RETURNN would copy to a local disk first. It is read where it is."""

    def __new__(cls, filename: str) -> "CachedFile":
        return super().__new__(cls, filename)

    @property
    def filename(self) -> str:
        return str(self)
