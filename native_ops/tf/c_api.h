// The part of TensorFlow's C API that the ops use. It is declared here and looked up when the library loads, so the
// build needs no TensorFlow, and one binary serves versions with and without versioned symbols.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rtf::tf {

struct Status;
struct Tensor;
struct OpBuilder;
struct ShapeContext;
struct KernelBuilder;
struct Construction;
struct Context;

struct AllocatorAttributes {
  size_t size = offsetof(AllocatorAttributes, on_host) + 1;
  unsigned char on_host = false;
};

// kAnyFloat is ours: the type in an op's attribute T. That is float32 or, on a GPU, also float16 or bfloat16.
// kVariable is the handle of a float32 variable, which the op changes in place.
enum DataType {
  kAnyFloat = 0,
  kFloat = 1,
  kInt32 = 3,
  kUint8 = 4,
  kInt64 = 9,
  kBFloat16 = 14,
  kHalf = 19,
  kVariable = 20
};
enum Code { kOk = 0, kInvalidArgument = 3, kResourceExhausted = 8 };

// Each is TensorFlow's function of that name with the prefix "TF_".
#define RTF_TF_FUNCTIONS(F)                                                                                      \
  F(Status*, NewStatus, ())                                                                                      \
  F(void, DeleteStatus, (Status*))                                                                               \
  F(void, SetStatus, (Status*, Code, const char*))                                                               \
  F(Code, GetCode, (const Status*))                                                                              \
  F(const char*, Message, (const Status*))                                                                       \
  F(DataType, TensorType, (const Tensor*))                                                                       \
  F(int, NumDims, (const Tensor*))                                                                               \
  F(int64_t, Dim, (const Tensor*, int))                                                                          \
  F(void*, TensorData, (const Tensor*))                                                                          \
  F(size_t, TensorByteSize, (const Tensor*))                                                                     \
  F(void, DeleteTensor, (Tensor*))                                                                               \
  F(OpBuilder*, NewOpDefinitionBuilder, (const char*))                                                           \
  F(void, OpDefinitionBuilderAddInput, (OpBuilder*, const char*))                                                \
  F(void, OpDefinitionBuilderAddOutput, (OpBuilder*, const char*))                                               \
  F(void, OpDefinitionBuilderAddAttr, (OpBuilder*, const char*))                                                 \
  F(void, OpDefinitionBuilderSetShapeInferenceFunction, (OpBuilder*, void (*)(ShapeContext*, Status*)))          \
  F(void, ShapeInferenceContextSetUnknownShape, (ShapeContext*, Status*))                                        \
  F(void, RegisterOpDefinition, (OpBuilder*, Status*))                                                           \
  F(KernelBuilder*, NewKernelBuilder,                                                                            \
    (const char*, const char*, void* (*)(Construction*), void (*)(void*, Context*), void (*)(void*)))            \
  F(void, KernelBuilder_TypeConstraint, (KernelBuilder*, const char*, DataType, Status*))                        \
  F(void, KernelBuilder_HostMemory, (KernelBuilder*, const char*))                                               \
  F(void, KernelBuilder_Priority, (KernelBuilder*, int32_t))                                                     \
  F(void, RegisterKernelBuilder, (const char*, KernelBuilder*, Status*))                                         \
  F(void, OpKernelConstruction_GetAttrBool, (Construction*, const char*, unsigned char*, Status*))               \
  F(void, OpKernelConstruction_GetAttrInt64, (Construction*, const char*, int64_t*, Status*))                    \
  F(void, OpKernelConstruction_GetAttrFloat, (Construction*, const char*, float*, Status*))                      \
  F(void, OpKernelConstruction_Failure, (Construction*, Status*))                                                \
  F(int, NumInputs, (Context*))                                                                                  \
  F(int, NumOutputs, (Context*))                                                                                 \
  F(void, GetInput, (Context*, int, Tensor**, Status*))                                                          \
  F(Tensor*, ForwardInputOrAllocateOutput, (Context*, const int*, int, int, const int64_t*, int, int*, Status*)) \
  F(Tensor*, AllocateTemp, (Context*, DataType, const int64_t*, int, AllocatorAttributes*, Status*))             \
  F(void, SetOutput, (Context*, int, const Tensor*, Status*))                                                    \
  F(void, TensorBitcastFrom, (const Tensor*, DataType, Tensor*, const int64_t*, int, Status*))                   \
  F(void, OpKernelContext_Failure, (Context*, Status*))

struct Api {
#define RTF_DECLARE(Result, name, parameters) Result(*name) parameters;
  RTF_TF_FUNCTIONS(RTF_DECLARE)
#undef RTF_DECLARE
  // Only training needs this one, and a program that just runs graphs may lack it.
  void (*GetInputTensorFromVariable)(Context*, int, bool, bool, bool, void (*)(Context*, Tensor*, Tensor*), Tensor**,
                                     Status*);
};

// Null in a process without TensorFlow. The kernels' C ABI still works there.
const Api* api();

}  // namespace rtf::tf
