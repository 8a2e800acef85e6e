// How a window slides along one axis of an image.

struct Axis {
  int64 image, size, stride, dilation, before, result;

  // The image's index under cell `tap` of the window at `position`, or -1 in the padding.
  INLINE int under(int position, int tap) const {
    const int index = position * (int)stride + tap * (int)dilation - (int)before;
    return index >= 0 && index < (int)image ? index : -1;
  }

  // The position at which cell `tap` of the window is on `index`, or -1.
  INLINE int position_of(int index, int tap) const {
    const int start = index + (int)before - tap * (int)dilation;
    return start >= 0 && start % (int)stride == 0 && start / (int)stride < (int)result ? start / (int)stride : -1;
  }
};
