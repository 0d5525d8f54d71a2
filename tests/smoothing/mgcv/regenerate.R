# Simulates data.csv, and writes mgcv's fits of it to rows.csv and numbers.csv. Run it in this folder, with Rscript.
# The files in the repository are from mgcv 1.9-4.
suppressMessages(library(mgcv))
set.seed(1)
n <- 200
d <- data.frame(x = round(runif(n), 3), z = round(runif(n), 3), g = rep(letters[1:8], length.out = n))
eta <- sin(5 * d$x)
mu <- exp(1 + eta)
level <- match(d$g, letters)
d$surface <- eta * (1 + d$z) + cos(4 * d$z) + rnorm(n, 0, 0.3)
d$curves <- eta + rnorm(8)[level] + rnorm(8)[level] * d$x + rnorm(n, 0, 0.3)
d$cycle <- sin(2 * pi * d$x) + rnorm(n, 0, 0.3)
d$uneven <- rnorm(n, eta, exp(sin(4 * d$z) - 1))
d$count <- rnbinom(n, size = 3, mu = mu)
d$cost <- rgamma(n, 4, 4 / mu)
d$catch <- rTweedie(mu, 1.5, 1)
d$share <- rbeta(n, 8 * plogis(eta), 8 * plogis(-eta))
d$wild <- eta + 0.3 * rt(n, 4)
d$grade <- findInterval(2 * eta + rlogis(n), c(-1, 0.5, 2)) + 1
d$kind <- max.col(cbind(0, 2 * eta, -2 * eta) - log(matrix(rexp(3 * n), n))) - 1
d$time <- rexp(n, mu)
d$event <- rbinom(n, 1, 0.8)
write.csv(rapply(d, signif, "numeric", how = "replace", digits = 4), "data.csv", row.names = FALSE, quote = FALSE)
d <- read.csv("data.csv", stringsAsFactors = TRUE)

fit <- function(formula, ...) gam(formula, data = d, method = "REML", ...)
fits <- list(
  tensor = fit(surface ~ te(x, z)),
  interaction = fit(surface ~ s(x, bs = "cr") + s(z, bs = "cr") + ti(x, z)),
  thin_plate = fit(surface ~ s(x, z)),
  slopes = fit(curves ~ s(x, bs = "cr") + s(g, bs = "re") + s(x, g, bs = "re")),
  cyclic = fit(cycle ~ s(x, bs = "cc", k = 11), knots = list(x = c(0, 1))),
  location_scale = fit(list(uneven ~ s(x, bs = "cr"), ~ s(z, bs = "cr")), family = gaulss(b = 0)),
  negative_binomial = fit(count ~ s(x, bs = "cr"), family = nb()),
  gamma = fit(cost ~ s(x, bs = "cr"), family = Gamma(link = "log")),
  tweedie = fit(catch ~ s(x, bs = "cr"), family = tw()),
  beta = fit(share ~ s(x, bs = "cr"), family = betar()),
  student_t = fit(wild ~ s(x, bs = "cr"), family = scat(min.df = 1)),
  ordered = fit(grade ~ s(x, bs = "cr"), family = ocat(R = 4)),
  multinomial = fit(list(kind ~ s(x, bs = "cr"), ~ s(x, bs = "cr")), family = multinom(K = 2)),
  cox = gam(time ~ s(x, bs = "cr"), data = d, weights = event, family = cox.ph())
)

# The first linear predictor and its errors, on the first rows.
rows <- lapply(names(fits), function(name) {
  given <- predict(fits[[name]], d[1:12, ], se.fit = TRUE)
  wide <- predict(fits[[name]], d[1:12, ], se.fit = TRUE, unconditional = TRUE)
  first <- function(values) signif(as.matrix(values)[, 1], 5)
  data.frame(name, eta = first(given$fit), se = first(given$se.fit), unconditional = first(wide$se.fit))
})
write.csv(do.call(rbind, rows), "rows.csv", row.names = FALSE, quote = FALSE)

theta <- function(name) fits[[name]]$family$getTheta(TRUE)
numbers <- list(
  negative_binomial = theta("negative_binomial"),
  gamma = fits$gamma$scale,
  tweedie = c(fits$tweedie$scale, theta("tweedie")),
  beta = theta("beta"),
  student_t = rev(theta("student_t")),
  ordered = theta("ordered")
)
numbers <- data.frame(name = rep(names(numbers), lengths(numbers)), value = signif(unlist(numbers), 5))
write.csv(numbers, "numbers.csv", row.names = FALSE, quote = FALSE)
