"""Item and user k-NN, and the decay and segmentation that wrap both (Scheubrein, 2019)."""
