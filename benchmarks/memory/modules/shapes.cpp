// Planted bugs in C++.
#include "module.h"
#include <vector>

struct Point { double x, y; };

struct Polygon {
    Point *points;
    int count;
    explicit Polygon(int corners) : points(new Point[corners]), count(corners) {
        for (int i = 0; i < count; i++) points[i] = {i + 0.5, i + 2.0};
    }
    ~Polygon() { delete[] points; }
    void close_ring() { points[count++] = points[0]; }  // Bug: there is no room for it.
};

FUNCTION(outline) {
    int corners;
    ARGUMENTS("i", &corners);
    Polygon polygon(corners);
    polygon.close_ring();
    return PyBytes_FromStringAndSize((char *)polygon.points, corners * sizeof(Point));
}

struct Tree {
    struct Node { long last_child, parent; };
    std::vector<Node> nodes{{0, 0}};
    void add_child(long index) {
        Node &parent = nodes[index];
        nodes.push_back({0, index});
        parent.last_child = nodes.size() - 1;  // Bug: push_back may have moved the nodes.
    }
};

FUNCTION(grow_tree) {
    long count;
    ARGUMENTS("l", &count);
    Tree tree;
    for (long i = 0; i < count; i++) tree.add_child(0);
    return PyLong_FromSize_t(tree.nodes.size());
}

static void fill_distances(std::vector<double> &table, int count) {
    for (int i = 0, at = 0; i < count; i++)
        for (int j = 0; j <= i; j++) table[at++] = i - j + 0.5;
}

FUNCTION(distances) {
    int count;
    ARGUMENTS("i", &count);
    std::vector<double> table(count * (count - 1) / 2);  // Bug: the diagonal is stored too.
    fill_distances(table, count);
    return PyBytes_FromStringAndSize((char *)table.data(), table.size() * sizeof(double));
}

struct Image {  // Bug: a copy shares the pixels.
    char *pixels;
    int size;
    explicit Image(int bytes) : pixels(new char[bytes]()), size(bytes) {}
    ~Image() { delete[] pixels; }
};

static PyObject *encode(Image image) { return PyBytes_FromStringAndSize(image.pixels, image.size); }

FUNCTION(blank_image) {
    int size;
    ARGUMENTS("i", &size);
    Image image(size);
    return encode(image);
}

struct Shape { virtual ~Shape() {} virtual double area() const = 0; };
struct Square : Shape { double side = 2; double area() const override { return side * side; } };
struct Circle : Shape { double radius = 1; double area() const override { return 3.14 * radius; } };
static std::vector<Shape *> scene;

FUNCTION(add_shapes) {
    scene.push_back(new Square);
    scene.push_back(new Circle);
    Py_RETURN_NONE;
}

FUNCTION(remove_shape) {
    delete scene.back();  // Bug: it stays in the scene.
    Py_RETURN_NONE;
}

FUNCTION(total_area) {
    double total = 0;
    for (Shape *shape : scene) total += shape->area();
    return PyFloat_FromDouble(total);
}

MODULE(shapes, ENTRY(outline), ENTRY(grow_tree), ENTRY(distances), ENTRY(blank_image),
       ENTRY(add_shapes), ENTRY(remove_shape), ENTRY(total_area))
