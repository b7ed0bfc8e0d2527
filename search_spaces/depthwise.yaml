# Knobs of depthwise convolutions. The validity rules are in kernels/convolution/depthwise/configs.py.
cuda:
  depthwise_window:
    threads: [128, 256]
    channels: [1, 2, 4] # input channels in a thread, if channels are last
    columns: [2, 4, 8] # output columns in a thread
    rows: [4, 8, 16, 32, 64] # about how many output rows a thread walks down
    steps: [2, 4, 8] # how many of them it loads for at once
    prefetch: [false, true] # whether it does so while it works on the ones before
