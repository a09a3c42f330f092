from scipy import special


def test_characteristic_values():
    for degree in range(130, 190):
        assert len(special.obl_cv_seq(0, degree, 1.0)) == degree + 1
