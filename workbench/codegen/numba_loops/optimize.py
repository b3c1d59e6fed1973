"""A script that optimizes the LLVM IR on its input, and prints the loop vectorizer's remarks.

LLVM's options belong to the whole process, and it writes remarks only to standard error. So this
runs in a process of its own, which imports nothing but llvmlite.
"""

import json
import sys

from llvmlite import binding as llvm


def main(settings: str) -> None:
    options, machine, level, packs_scalars = json.loads(settings)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for option in options:
        llvm.set_option("optimize", option)
    target = llvm.Target.from_triple(llvm.get_process_triple())
    tuning = llvm.create_pipeline_tuning_options(speed_level=level)
    tuning.loop_vectorization, tuning.slp_vectorization = True, packs_scalars
    passes = llvm.create_pass_builder(target.create_target_machine(**machine), tuning)
    module = llvm.parse_assembly(sys.stdin.buffer.read().decode())
    passes.getModulePassManager().run(module, passes)
    sys.stdout.buffer.write(str(module).encode())


if __name__ == "__main__":
    main(sys.argv[1])
