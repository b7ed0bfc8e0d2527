cpu:
  tiled:
    block: [8, 16, 32]
