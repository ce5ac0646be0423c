"""Writes a trained model as two files of plain C.

Unlike the other targets, it cannot know the width of a vector, which the C compiler chooses. It
also runs a single row, with no gradients and no threads. So it plans a step program in its own way.

    passes      rewrites the program, so that each product has one matrix
    stages      cuts it at the products that take a window of steps at once
    tasks       lists each stage's work, and groups it into nests of loops
    steps       writes each stage, with `nests` and `matrices`, where `placement` puts its values
    run         puts the stages in their loops through time
    files       adds the header, the other functions, the `helpers` and the constants
"""
