# Reads cann.h, and prints the C source of one library of CANN's split layout: awk -v part=nn -f split.awk cann.h
#
# Each of its functions passes the call on to libcpu_cann.so. That is opened at run time and not linked, because a
# search for a symbol also looks in a library's dependencies.

BEGIN {
    # By the repository that holds each operator: hicann/ops-math, ops-nn and ops-transformer.
    place("math", "Add Addcmul ArgMax Argsort Cast Cat Cumsum Div Exp InplaceAdds InplaceCopy InplaceZero Mul Neg")
    place("math", "ReduceSum SplitWithSize Sub SWhere")
    place("math", "GeTensor Sort")
    place("nn", "Gather")
    place("nn", "AddRmsNorm ApplyTopKTopP AscendQuantV3 BatchMatMul DequantSwigluQuant DynamicQuant GeluV2 IndexSelect")
    place("nn", "LayerNorm LogSoftmax Matmul QuantMatmulV4 RmsNorm ScatterNdUpdate Sigmoid Silu Softmax SwiGlu Topk")
    place("nn", "Softplus WeightQuantBatchMatmulV2")
    place("nn", "AddRmsNormDynamicQuant AddRmsNormQuant AddRmsNormQuantV2 MatmulWeightNz QuantMatmulWeightNz")
    place("transformer", "GroupedMatmulSwigluQuantWeightNZ GroupedMatmulWeightNz")
    place("transformer", "ApplyRotaryPosEmb FusedInferAttentionScore FusedInferAttentionScoreV4 GroupedMatmulV4")
    place("transformer", "ChunkGatedDeltaRule RecurrentGatedDeltaRule")
    place("transformer", "GroupedMatmulV5 MoeFinalizeRoutingV2 MoeGatingTopK MoeGatingTopKSoftmax MoeGatingTopKSoftmaxV2")
    place("transformer", "MoeInitRoutingV2 MoeInitRoutingV3 MoeTokenUnpermute ScatterPaKvCache")

    print "#include <cann.h>\n#include <dlfcn.h>\n#include <stdio.h>\n#include <stdlib.h>"
    print "static void* find(const char* name) {"
    print "    void* device = dlopen(\"libcpu_cann.so\", RTLD_NOW | RTLD_LOCAL);"
    print "    void* found = device ? dlsym(device, name) : NULL;"
    print "    if (!found) { fprintf(stderr, \"%s; run install-cpu-cann again\\n\", dlerror()); abort(); }"
    print "    return found;\n}"
    if (part == "runtime") print "const char aclCpuDeviceMarker = 1;"
}

function place(library, operators,    names, i) {
    for (i = split(operators, names, " "); i > 0; i--) library_of["aclnn" names[i]] = library
}

function belongs_here(name) {
    if (name ~ /^Hccl/) return part == "hccl"
    if (name ~ /^(aclCreate|aclDestroy|aclnnInit$|aclnnFinalize$)/) return part == "nnopbase"
    if (name !~ /^aclnn/) return part == "runtime"
    sub(/Get(Max)?WorkspaceSize$/, "", name)
    if (!(name in library_of)) {
        print "cpu-cann/split.awk does not say which library has " name >"/dev/stderr"
        exit 1
    }
    return part == library_of[name] || part == "operators"
}

function forward(prototype,    name, list, params, count, arguments, i) {
    match(prototype, /[A-Za-z0-9]+\(/)
    name = substr(prototype, RSTART, RLENGTH - 1)
    list = substr(prototype, RSTART + RLENGTH)
    if (!belongs_here(name)) return
    sub(/\);$/, "", list)
    count = list == "void" ? 0 : split(list, params, ",")
    for (i = 1; i <= count; i++) {
        sub(/.*[ *]/, "", params[i])
        arguments = arguments (i > 1 ? ", " : "") params[i]
    }
    sub(/;$/, " {", prototype)
    print prototype
    print "    static __typeof__(" name ")* _Atomic target;"
    print "    if (!target) target = find(\"" name "\");"
    print "    return target(" arguments ");\n}"
}

/^[a-zA-Z][a-zA-Z_ *]* (acl|Hccl)[A-Za-z0-9]+\(/ { is_open = 1 }
is_open { text = text $0 }
is_open && /;$/ { forward(text); text = ""; is_open = 0 }
