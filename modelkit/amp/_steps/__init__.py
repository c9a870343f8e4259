"""Attach and run a module's steps. A step is a function that runs around a module's `forward`.

Read the files in this order:

1. `attached` defines a step, and how a module stores its steps.
2. `forward` attaches and removes them, and `entry` runs them.
3. `slots` finds the `forward` beneath the wrappers of accelerate and diffusers, `patches` detects a
   patched `forward`, and `methods` runs steps around a module's other public methods.
4. `float32` and `functional` implement the options of those names. `select` matches their patterns,
   and `widening` calls a function on float32 copies of its arguments.
5. `options` records the arguments of `optimize`, so that advice can repeat them. `settings` notices
   if a module's own settings change after that call.
"""
