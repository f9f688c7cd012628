"""The pass that classifies a mask's cells, and copies its values if the mask is being prepared."""

from ptxwheel import arrays
from ptxwheel.devices.views import is_host_array
from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.fattn.check.call import MASK_TYPES
from ptxwheel.fattn.check.features import Element
from ptxwheel.fattn.check.layout import MAX_COUNT, ArrayLayout, require_at_most
from ptxwheel.fattn.check.mask_layout import Mask, check_prepared_mask, check_raw_mask
from ptxwheel.fattn.check.overlap import overlap, require_apart
from ptxwheel.fattn.launch.modules import Functions, classifier_request
from ptxwheel.fattn.launch.parameters import MASK_SOURCE_FIELDS
from ptxwheel.fattn.prepared_mask import CELL, PreparedMask, prepared_layout, prepared_types

_pack_source = MASK_SOURCE_FIELDS.pack_in_order


class Classifier:
    """The pass over masks of one type."""

    def __init__(self, functions: Functions, element: Element, values: Element = Element.none) -> None:
        """`values` is the type of the copy, if one is made."""
        name, _ = request = classifier_request(element)
        sizes = functions.exports(name)
        self._launch = functions.launcher_of(request, name)
        self._block, self._shared_bytes = (sizes["threads"], 1, 1), sizes["shared_bytes"]
        self._value_element = values

    def run(self, mask: Mask, stream: int, *, source: int, classes: int, values: int = 0) -> None:
        """The keywords are addresses. Without `values`, the pass only classifies."""
        _, heads, rows, columns = mask.stored_shape
        block = _pack_source(
            source, values, classes, *mask.strides, heads, rows, columns, self._value_element
        )
        if mask.cells:
            self._launch(block, (mask.cells, 1, 1), self._block, self._shared_bytes, stream)


def prepare(
    functions: Functions, scope: arrays.Scope, given: object, out: PreparedMask | None
) -> PreparedMask:
    view = scope.view(given, "mask")
    ArrayLayout.of(view, "mask").require_type(*MASK_TYPES)
    mask = check_raw_mask(view).classify()
    types = prepared_types(view.dtype)
    require_launchable(mask)
    if out is None:
        values_shape, classes_shape = prepared_layout(mask.stored_shape)
        values, classes = scope.empty(values_shape, types[0]), scope.empty(classes_shape, "uint8")
    elif isinstance(out, PreparedMask):
        # On a GPU the buffers are ours to write, even in a library whose arrays are immutable.
        values, classes = (scope.view(each, "out", is_host_array(each)) for each in (out.values, out.classes))
        if check_prepared_mask(mask.stored_shape, values, classes, "out").is_sparse:
            raise ArgumentTypeError("out is a sparse mask, which cannot be refilled: leave it out.")
        if values.dtype not in types:
            raise ArgumentTypeError(
                f"out holds {values.dtype} values, which would round those of a {view.dtype} mask: "
                f"pass as out= a mask that was prepared from {view.dtype}, or cast mask to {values.dtype}."
            )
        require_apart(values, "out", view, "mask")
        require_apart(classes, "out", view, "mask")
        if overlap(values, classes):
            raise ArgumentError("out's values and classes are the same memory: use prepare_mask's own.")
        arrays.mark_as_written(out.values)
        arrays.mark_as_written(out.classes)
    else:
        raise ArgumentTypeError(f"out must be an earlier result of prepare_mask, not {type(out).__name__}.")
    classifier = Classifier(functions, Element[view.dtype], values=Element[values.dtype])
    classifier.run(mask, scope.stream, source=view.pointer, classes=classes.pointer, values=values.pointer)
    if out is None:
        return PreparedMask(scope.result(values), scope.result(classes), mask.stored_shape)
    out.shape = mask.stored_shape
    return out


def require_launchable(mask: Mask) -> None:
    if mask.cells > MAX_COUNT // CELL or not mask.cells:  # or else no dimension can be too long
        require_at_most(mask.cells, MAX_COUNT, f"The number of {CELL} x {CELL} cells in mask")
        require_at_most(max(mask.stored_shape[1:]), MAX_COUNT, "The longest dimension of mask")
