"""Which way to choose rates fine-tunes best?"""
