/* Runs RmsNorm and then Matmul through aclnn, and checks the result against plain loops. `.ci/cpu-cann` builds it. */
#include <cann.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 3, WIDTH = 32, COLUMNS = 5, KEEP_DTYPE = 0 };
static const double EPSILON = 1e-6;

#define CHECK(call) check(#call, (call))

static void check(const char* call, int status) {
    if (status != ACL_SUCCESS) {
        const char* message = aclGetRecentErrMsg();
        fprintf(stderr, "%s failed with status %d: %s\n", call, status, message ? message : "no message");
        exit(1);
    }
}

typedef struct {
    void* data;
    aclTensor* tensor;
} Array;

/* An f32 array of rank 1 or 2, filled from `values` unless that is NULL. */
static Array array(uint64_t rank, const int64_t* dims, const float* values) {
    const int64_t strides[] = {dims[rank - 1], 1};
    const size_t bytes = (size_t)(rank == 2 ? dims[0] * dims[1] : dims[0]) * aclDataTypeSize(ACL_FLOAT);
    Array made;
    CHECK(aclrtMalloc(&made.data, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
    if (values) {
        CHECK(aclrtMemcpy(made.data, bytes, values, bytes, ACL_MEMCPY_HOST_TO_DEVICE));
    }
    made.tensor = aclCreateTensor(dims, rank, ACL_FLOAT, strides + 2 - rank, 0, ACL_FORMAT_ND, dims, rank, made.data);
    CHECK(made.tensor == NULL);
    return made;
}

static void* workspace(uint64_t bytes) {
    void* data = NULL;
    if (bytes > 0) {
        CHECK(aclrtMalloc(&data, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
    }
    return data;
}

static void on_device(const float* x, const float* gamma, const float* weight, float* result) {
    aclrtStream stream;
    CHECK(aclInit(NULL));
    CHECK(aclnnInit(NULL));
    CHECK(aclrtSetDevice(0));
    CHECK(aclrtCreateStream(&stream));
    enum { X, GAMMA, WEIGHT, NORMED, RSTD, OUT, ARRAYS };
    const Array a[ARRAYS] = {
        [X] = array(2, (int64_t[]){ROWS, WIDTH}, x),
        [GAMMA] = array(1, (int64_t[]){WIDTH}, gamma),
        [WEIGHT] = array(2, (int64_t[]){WIDTH, COLUMNS}, weight),
        [NORMED] = array(2, (int64_t[]){ROWS, WIDTH}, NULL),
        [RSTD] = array(2, (int64_t[]){ROWS, 1}, NULL),
        [OUT] = array(2, (int64_t[]){ROWS, COLUMNS}, NULL),
    };

    uint64_t size;
    aclOpExecutor* executor;
    void* workspaces[2];
    CHECK(aclnnRmsNormGetWorkspaceSize(
        a[X].tensor, a[GAMMA].tensor, EPSILON, a[NORMED].tensor, a[RSTD].tensor, &size, &executor));
    CHECK(aclnnRmsNorm(workspaces[0] = workspace(size), size, executor, stream));
    CHECK(aclnnMatmulGetWorkspaceSize(a[NORMED].tensor, a[WEIGHT].tensor, a[OUT].tensor, KEEP_DTYPE, &size, &executor));
    CHECK(aclnnMatmul(workspaces[1] = workspace(size), size, executor, stream));
    CHECK(aclrtSynchronizeStream(stream));
    const size_t bytes = ROWS * COLUMNS * sizeof(float);
    CHECK(aclrtMemcpy(result, bytes, a[OUT].data, bytes, ACL_MEMCPY_DEVICE_TO_HOST));

    /* An operator library's refusal must reach the runtime library's error text. */
    const aclnnStatus refusal =
        aclnnMatmulGetWorkspaceSize(a[X].tensor, a[X].tensor, a[OUT].tensor, KEEP_DTYPE, &size, &executor);
    if (refusal != ACLNN_ERR_PARAM_INVALID || aclGetRecentErrMsg() == NULL) {
        fprintf(stderr, "a product of mismatched shapes gave status %d, or no message\n", refusal);
        exit(1);
    }

    for (int i = 0; i < ARRAYS; i++) {
        CHECK(aclDestroyTensor(a[i].tensor));
        CHECK(aclrtFree(a[i].data));
    }
    for (int i = 0; i < 2; i++) {
        CHECK(workspaces[i] ? aclrtFree(workspaces[i]) : ACL_SUCCESS);
    }
    CHECK(aclrtDestroyStream(stream));
    CHECK(aclrtResetDevice(0));
    CHECK(aclnnFinalize());
    CHECK(aclFinalize());
}

static double expected(const float* row, const float* gamma, const float* column) {
    double squares = 0, sum = 0;
    for (int i = 0; i < WIDTH; i++) {
        squares += (double)row[i] * row[i];
        sum += (double)row[i] * gamma[i] * column[i * COLUMNS];
    }
    return sum / sqrt(squares / WIDTH + EPSILON);
}

static void fill(float* values, int count, float step) {
    for (int i = 0; i < count; i++) {
        values[i] = sinf(step * (float)(i + 1));
    }
}

int main(void) {
    float x[ROWS * WIDTH], gamma[WIDTH], weight[WIDTH * COLUMNS], result[ROWS * COLUMNS];
    fill(x, ROWS * WIDTH, 0.7f);
    fill(gamma, WIDTH, 0.1f);
    fill(weight, WIDTH * COLUMNS, 1.3f);
    on_device(x, gamma, weight, result);
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        const double wanted = expected(x + i / COLUMNS * WIDTH, gamma, weight + i % COLUMNS);
        if (!(fabs(result[i] - wanted) <= 1e-4)) {
            fprintf(stderr, "element %d is %g, not %g\n", i, result[i], wanted);
            return 1;
        }
    }
    puts("RmsNorm and Matmul agree with the plain loops");
    return 0;
}
