"""Spares Triton's interpreter two chores, which take two thirds of its time and check nothing."""

import dataclasses
import functools


@functools.cache
def speed_up():
    from triton.runtime import interpreter

    # It patches the whole language anew at each call of a device function. Once a launch will do.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_anew(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew

    # It repeats each integer operation in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
