"""Image files as the rows of `fastinfer predict`.

files.py      which files the command's inputs name
decoding.py   reads them as `keras.utils.load_img` does, ahead of the model
scaling.py    from pixels to the values that the model was trained on
"""
