"""The steps that a program is made of, each with the kernel that runs it."""
