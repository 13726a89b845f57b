"""A model's files in a local folder, and what every other place for them must offer."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rayresume.errors import ModelError


class Files:
    """A place that holds a model's files. It is plain data, so it can be sent to another node.

    Every failure is a rayresume error that names the file.
    """

    RETRY_SECONDS = 20.0  # A remote place may be down for this long before the run stops.

    @property
    def name(self) -> str:
        """Where the files are, without credentials."""
        raise NotImplementedError

    def path(self, file: str) -> Path:
        """The path of the whole file on this node. The file is fetched if it is not here yet."""
        raise NotImplementedError

    def bundle(self, files: Iterable[str]) -> None:
        """Have `path` put these files in one folder, as transformers needs its config and tokenizer."""

    def size(self, file: str) -> int:
        return self.path(file).stat().st_size

    def stamp(self, file: str) -> str:
        """A text that changes whenever the file is written. Getting it reads none of the file."""
        status = self.path(file).stat()
        return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"

    def peek(self, file: str, start: int, stop: int) -> bytes:
        """Read a few bytes, such as a header, fetching as little else as possible."""
        with self.path(file).open("rb") as stream:
            stream.seek(start)
            return stream.read(stop - start)

    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        """Fill `buffer` with the file's bytes from `start` on."""
        with self.path(file).open("rb") as stream:
            stream.seek(start)
            if stream.readinto(buffer) != len(buffer):
                raise self.error(file, "is truncated")

    def error(self, file: str, problem: str) -> ModelError:
        return ModelError(f"{file} of {self.name} {problem}.")


@dataclass(frozen=True)
class LocalFiles(Files):
    root: Path

    @property
    def name(self) -> str:
        return str(self.root)

    def listing(self, subfolder: str) -> set[str]:
        """The names of the files in the folder, and of those in one `subfolder` of it."""
        try:
            paths = [*self.root.iterdir(), *self.root.glob(f"{subfolder}/*")]
            return {path.relative_to(self.root).as_posix() for path in paths}
        except NotADirectoryError:
            raise ModelError(f"{self.name} is a file. Give the folder that holds the model's config.json.") from None
        except FileNotFoundError:
            raise ModelError(f"The model folder {self.name} does not exist.") from None
        except OSError as error:
            raise ModelError(f"The model folder {self.name} can't be read: {error.strerror}.") from None

    def path(self, file: str) -> Path:
        path = self.root / file
        try:
            path.open("rb").close()
        except FileNotFoundError:
            hint = "" if self.root.exists() else ", as the folder is not on this node. Use a shared folder or a URL"
            raise self.error(file, f"is missing{hint}") from None
        except OSError as error:
            raise self.error(file, f"can't be read: {error.strerror}") from None
        return path
