"""What a callable can see of its points."""

from collections.abc import Callable

from torch import Tensor

from torchcal.arrays import UserData
from torchcal.copies import copied

Reader = Callable[[str], UserData]  # from an entry's name to its value


class Context:
    """The points that a term is on, masked ones included. All but `x` and `meta` are in comparison space.

    A problem makes these for its terms: `read(name)` gives an entry, and `size` is the number of points.
    """

    def __init__(self, read: Reader, size: int) -> None:
        self.read = read
        self.size = size

    __hash__ = None  # type: ignore[assignment]  # it is data, which `copied` copies

    def copy(self) -> "Context":
        """For one call of a user's function, which may write into the entries. Each is copied when first read."""
        entries: dict[str, UserData] = {}

        def read(name: str) -> UserData:
            if name not in entries:
                entries[name] = copied(self.read(name))
            return entries[name]

        return Context(read, self.size)

    def __len__(self) -> int:
        return self.size

    @property
    def x(self) -> UserData:
        """The data's x, through the term's `coords`."""
        return self.read("x")

    @property
    def y(self) -> Tensor:
        """The data."""
        return self.read("y")

    @property
    def y_err(self) -> Tensor:
        """The reported statistical errors."""
        return self.read("y_err")

    @property
    def ym(self) -> Tensor:
        """The prediction."""
        return self.read("ym")

    @property
    def slope(self) -> Tensor:
        """g′(y), which carries an absolute error of the physical data into the space g."""
        return self.read("slope")

    @property
    def y_scale(self) -> Tensor:
        """y g′(y), which carries a fractional error of the physical data: y itself, or 1 in log space."""
        return self.read("y_scale")

    @property
    def ym_scale(self) -> Tensor:
        """As `y_scale`, at the prediction."""
        return self.read("ym_scale")

    def meta(self, key: str) -> UserData:
        """The entry `key` of the data set's meta, at every point."""
        return self.read(f"meta:{key}")
