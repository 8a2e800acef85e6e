// How a window slides along one axis of an image.

struct Axis {
  int64 image, size, stride, dilation, before, result;

  // The image's index under cell `tap` of the window at `position`, or -1 in the padding.
  INLINE int under(int position, int tap) const {
    const int index = position * (int)stride + tap * (int)dilation - (int)before;
    return index >= 0 && index < (int)image ? index : -1;
  }

  // The positions whose window reaches from before `index` to past it, and the cell that is on it, or -1.
  INLINE int first_over(int index) const {
    const int reach = index + (int)before - ((int)size - 1) * (int)dilation;
    return reach > 0 ? (reach + (int)stride - 1) / (int)stride : 0;
  }
  INLINE int last_over(int index) const { return min((index + (int)before) / (int)stride, (int)result - 1); }
  INLINE int tap_on(int index, int position) const {
    const int gap = index + (int)before - position * (int)stride;
    return dilation == 1 ? gap : gap % (int)dilation ? -1 : gap / (int)dilation;
  }
};
