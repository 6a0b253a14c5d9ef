"""From LLVM's form of some functions to machine code, and loading that into this process."""

from typing import Any

import llvmlite.binding as llvm

from serving.compiler.targets import Target


def compile_module(source: Any, target: Target) -> bytes:
    """Return the object file of a module. Its loops are unrolled and vectorised only as written."""
    machine = _machine(target)
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    module = llvm.parse_assembly(str(source))
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def load(object_file: bytes, target: Target) -> Any:
    """Load an object file. The result has `get_function_address(name)`, and must be kept alive."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    return engine


def _machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_default_triple().create_target_machine(
        cpu=target.level, features="-prefer-256-bit", opt=2, reloc="static", jit=True
    )
