"""Turns emitted functions into machine code with Numba's code generator. Nothing is kept on disk."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock

from gat_sparse.backends.numba.emit import INT64, Pointer, Scope, Value, builder, call, convert

_numbers = itertools.count()
_libraries: list[Any] = []  # they own the machine code


class _Library(JITCodeLibrary):
    """Numba's three full rounds of optimisation would be most of the time to compile, and gain nothing here."""

    def _optimize_functions(self, module: Any) -> None:
        machine = self.codegen._tm
        module.data_layout = str(machine.target_data)
        if not hasattr(binding, "create_pass_builder"):  # before Numba 0.61
            with binding.create_pass_manager_builder() as recipe, binding.create_module_pass_manager() as passes:
                recipe.opt_level = 1
                machine.add_analysis_passes(passes)
                recipe.populate(passes)
                passes.run(module)
            return
        for function in module.functions:
            if not function.is_declaration:
                passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=1))
                passes.getFunctionPassManager().run(function, passes)

    def _optimize_final_module(self) -> None:
        pass


@functools.cache
def _codegen() -> Any:
    codegen = JITCPUCodegen("gat_sparse")
    codegen._library_class = _Library
    return codegen


def new_function(module: Any, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    function = ir.Function(module, ir.FunctionType(result, arguments), f"{name}_{next(_numbers)}")
    function.attributes.add("noinline")
    function.attributes.add("nounwind")
    return function


def compile_function(name: str, arguments: Sequence[Any], write: Callable[..., Any]) -> int:
    """The address of a function whose body `write` emits from its arguments. It returns an int64."""
    with global_compiler_lock:
        library = _codegen().create_library(name)
        function = new_function(library.create_ir_module(name), name, INT64, arguments)
        with Scope(function):
            result = write(*function.args)
            builder().ret(convert(0 if result is None else result, INT64))
        library.add_ir_module(function.module)
        _libraries.append(library)
        return library.get_pointer_to_function(function.name)


def subroutine(write: Callable[..., Any]) -> Callable[..., Value]:
    """Compiles a function once for all kernels. Arguments that are not a `Value` select a variant."""
    addresses: dict[tuple[Any, ...], int] = {}

    @functools.wraps(write)
    def emit_call(*arguments: Any) -> Value:
        values = [argument for argument in arguments if isinstance(argument, Value)]
        variant = tuple(
            getattr(given, "element", given.type) if isinstance(given, Value) else given for given in arguments
        )

        def write_variant(*held: Any) -> Any:
            inner = (
                Pointer(h, v.element) if isinstance(v, Pointer) else Value(h) for v, h in zip(values, held, strict=True)
            )
            return write(*[next(inner) if isinstance(given, Value) else given for given in arguments])

        if variant not in addresses:
            addresses[variant] = compile_function(write.__name__, [value.type for value in values], write_variant)
        return call(addresses[variant], INT64, *values)

    return emit_call
