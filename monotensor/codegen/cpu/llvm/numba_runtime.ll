; What Numba's code needs of Numba's runtime, on the C library alone.

; A block starts with its NRT_MemInfo: references, a destructor and its data, the elements, their size.
; No array outlives a call or leaves its thread, so counting needs no atomics.
declare ptr @malloc(i64)
declare void @free(ptr)
define ptr @NRT_MemInfo_alloc_aligned(i64 %size, i32 %alignment) {
  %whole = call i64 @llvm.uadd.sat.i64(i64 %size, i64 128)
  %block = call ptr @malloc(i64 %whole)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %done, label %fill
fill:
  %past = getelementptr i8, ptr %block, i64 127
  %data = call ptr @llvm.ptrmask.p0.i64(ptr %past, i64 -64)
  %with_data = insertvalue {i64, ptr, ptr, ptr, i64} {i64 1, ptr null, ptr null, ptr null, i64 0}, ptr %data, 3
  %info = insertvalue {i64, ptr, ptr, ptr, i64} %with_data, i64 %size, 4
  store {i64, ptr, ptr, ptr, i64} %info, ptr %block
  br label %done
done:
  ret ptr %block
}
define void @NRT_incref(ptr %block) {
  call void @count(ptr %block, i64 1)
  ret void
}
define void @NRT_decref(ptr %block) {
  call void @count(ptr %block, i64 -1)
  ret void
}
define void @count(ptr %block, i64 %change) {
  %borrowed = icmp eq ptr %block, null
  br i1 %borrowed, label %done, label %owned
owned:
  %before = load i64, ptr %block
  %after = add i64 %before, %change
  store i64 %after, ptr %block
  %unused = icmp eq i64 %after, 0
  br i1 %unused, label %release, label %done
release:
  call void @free(ptr %block)
  br label %done
done:
  ret void
}
define ptr @NRT_MemInfo_alloc(i64 %size) {
  %block = call ptr @NRT_MemInfo_alloc_aligned(i64 %size, i32 8)
  ret ptr %block
}

; The arguments of an exception.
define ptr @NRT_Allocate(i64 %size) {
  %block = call ptr @malloc(i64 %size)
  ret ptr %block
}
define void @NRT_Free(ptr %block) {
  call void @free(ptr %block)
  ret void
}

; Only row-major arrays are reshaped: those whose strides, where they matter, are the products of the later sizes.
define i32 @numba_attempt_nocopy_reshape(i64 %rank, ptr %sizes, ptr %strides, i64 %new_rank, ptr %new_sizes,
                                         ptr %new_strides, i64 %item, i32 %by_columns) {
  %wanted = alloca [64 x i64]
  %kept = call i1 @lay_out(i64 %rank, ptr %sizes, ptr %wanted, ptr %strides, i64 %item)
  %_ = call i1 @lay_out(i64 %new_rank, ptr %new_sizes, ptr %new_strides, ptr %new_strides, i64 %item)
  %result = zext i1 %kept to i32
  ret i32 %result
}
define i1 @lay_out(i64 %rank, ptr %sizes, ptr %strides, ptr %others, i64 %item) {
entry:
  br label %test
test:
  %left = phi i64 [%rank, %entry], [%axis, %step]
  %stride = phi i64 [%item, %entry], [%next, %step]
  %alike = phi i1 [true, %entry], [%still, %step]
  %done = icmp eq i64 %left, 0
  br i1 %done, label %end, label %step
step:
  %axis = sub i64 %left, 1
  %size_at = getelementptr i64, ptr %sizes, i64 %axis
  %stride_at = getelementptr i64, ptr %strides, i64 %axis
  %other_at = getelementptr i64, ptr %others, i64 %axis
  store i64 %stride, ptr %stride_at
  %size = load i64, ptr %size_at
  %other = load i64, ptr %other_at
  %equal = icmp eq i64 %other, %stride
  %single = icmp eq i64 %size, 1
  %fits = or i1 %equal, %single
  %still = and i1 %alike, %fits
  %next = mul i64 %stride, %size
  br label %test
end:
  %empty = icmp eq i64 %stride, 0
  %result = or i1 %alike, %empty
  ret i1 %result
}

; Windows has this one only in double precision.
declare double @hypot(double, double)
define float @hypotf(float %x, float %y) {
  %wide_x = fpext float %x to double
  %wide_y = fpext float %y to double
  %wide = call double @hypot(double %wide_x, double %wide_y) nobuiltin
  %result = fptrunc double %wide to float
  ret float %result
}
