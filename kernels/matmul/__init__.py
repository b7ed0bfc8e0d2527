"""Matrix products: `addmm`, `mm` and `linear`."""
