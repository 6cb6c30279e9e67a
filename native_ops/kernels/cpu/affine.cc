// A linear layer on the real rows of a batch, and its gradients.
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/real_rows.h"

namespace rtf::RTF_ISA {
namespace {

template <typename T>
Rows<T> pointers_to(const RealRows& rows, T* data, int64_t width) {
  Rows<T> pointers(width);
  for (const int64_t row : rows.indices()) pointers.add(data + row * width);
  return pointers;
}

// The weights or their gradient, as they are stored.
template <typename T>
Rows<T> stored(const RtfAffine& p, T* data) {
  return p.transposed ? Rows(data, p.outputs, p.inputs) : Rows(data, p.inputs, p.outputs);
}

}  // namespace

void affine(const RtfAffine& p) {
  const RealRows rows(p.rows, p.outputs);
  const Rows w = stored(p, p.w);
  prefer_huge_pages(p.y, p.rows.count * p.outputs);
  matmul(pointers_to(rows, p.x, p.inputs).view(), p.transposed ? w.view().transpose() : w.view(),
         pointers_to(rows, p.y, p.outputs).view(), p.bias);
  rows.fill_padding(p.y, p.outputs);
}

void affine_input_grad(const RtfAffine& p) {
  const RealRows rows(p.rows, p.inputs);
  const Rows w = stored(p, p.w);
  prefer_huge_pages(p.d_x, p.rows.count * p.inputs);
  matmul(pointers_to(rows, p.d_y, p.outputs).view(), p.transposed ? w.view() : w.view().transpose(),
         pointers_to(rows, p.d_x, p.inputs).view());
  rows.zero_padding(p.d_x, p.inputs);
}

void affine_weight_grad(const RtfAffine& p) {
  const RealRows rows(p.rows, p.outputs);
  const Rows x = pointers_to(rows, p.x, p.inputs), d_y = pointers_to(rows, p.d_y, p.outputs);
  if (p.bias) std::copy_n(rows.column_sums(p.d_y).data(), p.outputs, p.d_bias);
  prefer_huge_pages(p.d_w, p.inputs * p.outputs);
  matmul((p.transposed ? d_y : x).view().transpose(), (p.transposed ? x : d_y).view(), stored(p, p.d_w).view());
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(affine, RtfAffine)
RTF_EXPORT(affine_input_grad, RtfAffine)
RTF_EXPORT(affine_weight_grad, RtfAffine)
